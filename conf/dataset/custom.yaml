path: null
classes: null
