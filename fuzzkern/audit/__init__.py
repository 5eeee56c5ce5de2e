"""Turns a pair of KernelBench-format files into a target, and audits it. See docs/audit.md."""
