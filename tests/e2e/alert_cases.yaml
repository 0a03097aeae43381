# For `promtool test rules`. Each alert has a case in which it fires, and one in which it must not.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - name: a sick GPU is named, unless its whole driver is down
    interval: 1m
    input_series:
      - {series: 'aliquot_gpu_healthy{node="a",gpu="0"}', values: 1x30}
      - {series: 'aliquot_gpu_healthy{node="a",gpu="1"}', values: 0x30}
      - {series: 'aliquot_gpu_healthy{node="b",gpu="0"}', values: 0x30}
      - {series: 'aliquot_driver_up{node="a"}', values: 1x30}
      - {series: 'aliquot_driver_up{node="b"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: AliquotGPUUnhealthy}
      - eval_time: 6m
        alertname: AliquotGPUUnhealthy
        exp_alerts:
          - exp_labels: {node: a, gpu: "1", severity: critical}
            exp_annotations: {summary: GPU 1 of a takes no new pods. See kubectl describe gpunode a.}
      - {eval_time: 15m, alertname: AliquotDriverDown}
      - eval_time: 21m
        alertname: AliquotDriverDown
        exp_alerts:
          - exp_labels: {node: b, severity: critical}
            exp_annotations: {summary: b has GPUs and no working driver. Run aliquot doctor in its agent's pod.}

  - name: the first XID fires, clears, and fires again when it repeats; a program's own never does
    interval: 1m
    input_series:
      - {series: 'aliquot_gpu_xid_events_total{node="a",gpu="0",xid="79"}', values: _x20 1x40 2x10}
      - {series: 'aliquot_gpu_xid_events_total{node="a",gpu="0",xid="31"}', values: _x20 1+1x50}
    alert_rule_test:
      - eval_time: 22m
        alertname: AliquotGPUFault
        exp_alerts: &xid
          - exp_labels: {node: a, gpu: "0", xid: "79", severity: warning}
            exp_annotations: {summary: GPU 0 of a reported XID 79. See the node's kernel log.}
      - {eval_time: 50m, alertname: AliquotGPUFault}
      - {eval_time: 65m, alertname: AliquotGPUFault, exp_alerts: *xid}

  - name: only memory beyond the margin is an excess
    interval: 1m
    input_series:
      - {series: 'aliquot_tenant_memory_granted_bytes{name="full"}', values: 1000000000x10}
      - {series: 'aliquot_tenant_memory_used_bytes{name="full"}', values: 1010000000x10}
      - {series: 'aliquot_tenant_memory_granted_bytes{name="over"}', values: 1000000000x10}
      - {series: 'aliquot_tenant_memory_used_bytes{name="over"}', values: 2000000000x10}
      - {series: 'aliquot_tenant_memory_used_bytes{name="unlimited"}', values: 9000000000x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: AliquotTenantOverGrant
        exp_alerts:
          - exp_labels: {name: over, severity: warning}
            exp_annotations: {summary: over holds more GPU memory than it was granted. See its pod's events.}

  - name: refusals must go on
    interval: 1m
    input_series:
      - {series: 'aliquot_tenant_refusals_total{name="once"}', values: 0 3x30}
      - {series: 'aliquot_tenant_refusals_total{name="always"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: AliquotTenantOutOfMemory
        exp_alerts:
          - exp_labels: {name: always, severity: info}
            exp_annotations: {summary: always keeps being refused GPU memory. Its share may be too small.}

  - name: a display is no stranger worth waking for, and only our own targets count
    interval: 1m
    input_series:
      - {series: 'aliquot_gpu_ungranted_memory_bytes{node="a",gpu="0"}', values: 4000000x20}
      - {series: 'aliquot_gpu_ungranted_memory_bytes{node="a",gpu="1"}', values: 4000000000x20}
      - {series: 'up{job="aliquot-agent",instance="x"}', values: 0x20}
      - {series: 'up{job="other",instance="y"}', values: 0x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: AliquotUngrantedMemory
        exp_alerts:
          - exp_labels: {node: a, gpu: "1", severity: warning}
            exp_annotations: {summary: Processes outside any grant use GPU 1 of a. Run aliquot top in its agent's pod.}
      - eval_time: 11m
        alertname: AliquotAgentUnreachable
        exp_alerts:
          - exp_labels: {job: aliquot-agent, instance: x, severity: warning}
            exp_annotations: {summary: "The agent at x does not answer, so its node can start no GPU pod."}
