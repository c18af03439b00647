"""Back ends: each says which nodes it refuses, and builds a region into a step that can be saved."""
