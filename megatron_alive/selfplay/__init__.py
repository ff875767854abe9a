"""The three roles: from a document to an episode, and from that to samples."""
