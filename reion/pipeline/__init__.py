"""The stages. Each reads finished files and writes its own, so any stage is a job and any run resumes."""
