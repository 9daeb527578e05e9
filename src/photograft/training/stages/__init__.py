"""The trainable stages. Each supplies its networks and a step that yields named losses."""
