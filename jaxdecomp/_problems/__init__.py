"""What is asked: each problem owns its geometry, residual, error bound and tangent equation."""
