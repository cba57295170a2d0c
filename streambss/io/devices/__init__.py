"""Microphones, speakers, Lab Streaming Layer and replay."""
