groups:
  - name: aliquot
    rules:
      - alert: AliquotGPUUnhealthy
        expr: aliquot_gpu_healthy == 0 unless on (node) aliquot_driver_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} takes no new pods. See kubectl describe gpunode {{ $labels.node }}."
      - alert: AliquotDriverDown
        expr: aliquot_driver_up == 0
        # Long enough for a driver upgrade.
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has GPUs and no working driver. Run aliquot doctor in its agent's pod."
      - alert: AliquotGPUFault
        # A counter appears with its first XID, which `increase` alone would miss. The numbers left out
        # are programs' own mistakes.
        expr: |
          increase(aliquot_gpu_xid_events_total{xid!~"13|31|43|45|68|109"}[15m]) > 0
          or (aliquot_gpu_xid_events_total{xid!~"13|31|43|45|68|109"} unless aliquot_gpu_xid_events_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} reported XID {{ $labels.xid }}. See the node's kernel log."
      - alert: AliquotTenantOverGrant
        expr: aliquot_tenant_memory_used_bytes > aliquot_tenant_memory_granted_bytes + 64 * 1024 * 1024
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} holds more GPU memory than it was granted. See its pod's events."
      - alert: AliquotTenantOutOfMemory
        # Frameworks meet a refusal now and then, and carry on.
        expr: increase(aliquot_tenant_refusals_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} keeps being refused GPU memory. Its share may be too small."
      - alert: AliquotUngrantedMemory
        # Above what a display server takes.
        expr: aliquot_gpu_ungranted_memory_bytes > 256 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Processes outside any grant use GPU {{ $labels.gpu }} of {{ $labels.node }}. Run aliquot top in its agent's pod."
      - alert: AliquotAgentUnreachable
        expr: up{job="aliquot-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer, so its node can start no GPU pod."
