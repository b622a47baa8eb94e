"""What all figures and widgets share, and `wb.show`. Each subject's own figures lie beside that subject."""
