"""A whole model at work: its sequences, their pages, and the steps that extend them on either back end."""
