"""What the SDK's classes are made of: the connection, and the files sent and fetched."""
