"""The release of gputrace, and of the formats that it writes."""

VERSION = "0.1.0"

# Raised only when an older reader would misread what is written. Readers open every version up to this one.
FORMAT_VERSION = 1
