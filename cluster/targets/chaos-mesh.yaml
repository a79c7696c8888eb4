# Network faults through Chaos Mesh, with the command back end. It needs kubectl, and the plan network-partition.
# The resource expires after its `duration`, so the partition ends even if nobody is left to delete it.
format: 1
url: http://router.inference.svc:8000
nodes:
  - name: prefill-0
    role: prefill
    commands:
      pause:
        inject: |
          kubectl --context staging --namespace inference create -f - <<'END'
          apiVersion: chaos-mesh.org/v1alpha1
          kind: NetworkChaos
          metadata: {name: firedamp-prefill-0}
          spec:
            action: partition
            direction: both
            duration: 3m
            mode: all
            selector:
              pods: {inference: [prefill-0]}
            target:
              mode: all
              selector:
                namespaces: [inference]
                labelSelectors: {llm-d.ai/role: decode}
          END
          kubectl --context staging --namespace inference wait networkchaos/firedamp-prefill-0 --for=condition=AllInjected
        undo: kubectl --context staging --namespace inference delete networkchaos/firedamp-prefill-0 --ignore-not-found
        verify: |
          injected=$(kubectl --context staging --namespace inference get networkchaos/firedamp-prefill-0 \
            --ignore-not-found -o 'jsonpath={.status.conditions[?(@.type=="AllInjected")].status}') &&
            test "$injected" != True
  # Listed so that the blast radius knows of it.
  - name: prefill-1
    role: prefill
