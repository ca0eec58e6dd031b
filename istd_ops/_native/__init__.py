"""Where the build puts its shared objects."""
