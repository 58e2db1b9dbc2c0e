"""Read recordings of any format as records. Each format is a file or folder, with a row in `formats`."""
