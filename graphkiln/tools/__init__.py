"""What works on finished models and bundles: editing, benchmarks, exports, the HTML report."""
