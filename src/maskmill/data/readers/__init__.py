"""File formats, read in a stream. Nothing here knows a particular data set's files or splits."""
