"""The web page: its files, the routes that serve them, and its example model."""
