"""Write a bundle in the form that a deployment loads."""
