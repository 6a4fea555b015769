"""The pipeline's stages: synchronous objects that Faust and the embedded runner both drive."""
