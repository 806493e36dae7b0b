"""What the gs, s3 and http plugins share: the transport, its replies and uploads in parts."""
