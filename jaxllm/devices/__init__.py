"""What runs where: chips, meshes, sharding, costs, memory and hosts."""
