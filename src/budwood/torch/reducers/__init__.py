"""All-reduce for gradients: a *reducer* sums the ranks' gradients through one transport."""
