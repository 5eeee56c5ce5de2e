"""From a suspect case to a finding: confirm, shrink, attribute, deduplicate. No torch."""
