"""Goal methods to compare the default with. They cluster a window of pseudo-documents afresh from time to time."""
