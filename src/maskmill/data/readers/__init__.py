"""These modules read file formats as streams. None knows a data set's own files or splits.

Two terms recur. A role is what a column means, such as `image`, `text` or `split` (see
`columns.ROLES`). A place says where a value came from, for messages, as in "a.csv, line 3".
"""
