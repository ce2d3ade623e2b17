"""What runs inside a component. Modules that import `wit_world` load nowhere else."""
