"""`fuse_on_load`: fusing the models of a trainer whose code is not changed."""
