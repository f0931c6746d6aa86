"""Other tools' vector files. Layer N is the output of block N in all that is read or written here."""
