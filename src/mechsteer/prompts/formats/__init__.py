"""One reader a format. Each gives a `Table` and leaves the meaning of its columns to `records`."""
