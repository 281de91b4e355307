"""Tool schemas in a form that every provider takes."""
