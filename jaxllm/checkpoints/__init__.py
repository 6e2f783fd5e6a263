"""Finding a checkpoint, loading it onto devices, converting it and exporting it."""
