"""The modfs command."""
