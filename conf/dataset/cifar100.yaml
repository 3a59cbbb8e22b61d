path: null
classes: 100
