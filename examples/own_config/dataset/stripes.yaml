path: outputs/stripes.npz  # relative to the working directory
classes: 4
