"""Training scripts that ship with Regrow."""
