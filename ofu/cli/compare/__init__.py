"""`experiment=compare`: which method helps on a labelled sample, and by how much."""
