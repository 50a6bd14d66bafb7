"""One file per command: read inputs, call the layers below, write outputs."""
