"""From files to windows: formats, the reader, splits and tokenized windows."""
