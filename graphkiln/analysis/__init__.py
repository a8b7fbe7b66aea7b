"""What is known about a graph without changing it: shapes, sizes, costs, the typical workload."""
