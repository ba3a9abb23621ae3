"""Signatures, marshalling, programs, parameters, commands and tuning."""
