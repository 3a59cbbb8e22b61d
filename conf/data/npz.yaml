# Your own arrays x and y: data=npz data.path=FILE.
source: npz
path: null
standardise: true  # centre the inputs, and scale them by one factor to a mean variance of 1
