"""Making a gradient that is taken through a finished float16 result right, or an error."""
