"""What builds several candidate sessions and picks one."""
