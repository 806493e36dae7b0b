"""FileSystem, its state and the default instance."""
