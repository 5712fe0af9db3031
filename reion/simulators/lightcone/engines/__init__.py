"""The programs that compute a lightcone: our own in torch, and 21cmFAST."""
