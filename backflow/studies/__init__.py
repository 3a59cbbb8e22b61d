"""The studies that the paper proposes: tomography, the linearised prediction and curricula. See docs/studies.md."""
