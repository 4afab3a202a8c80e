"""Which samples there are, and in what order: datasets, data loaders and samplers."""
