apiVersion: v2
name: firedamp
description: A load and chaos tester for LLM inference services that checks whether each answer should have come at all
type: application
version: 0.1.0
appVersion: 0.1.0
