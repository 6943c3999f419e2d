"""The trainable heads of TCGL. They map features to the inputs of the functions in `tcgl_jax.losses`."""
