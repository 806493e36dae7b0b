"""From a URL to a readable file."""
