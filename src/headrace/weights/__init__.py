"""From files on disk to packed matrices."""
