"""What the core puts between a plugin's ops and the files that users hold."""
