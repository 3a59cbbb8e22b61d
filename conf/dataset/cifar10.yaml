path: null
classes: 10
