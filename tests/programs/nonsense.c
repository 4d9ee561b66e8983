/* Exports what a JVM does, with tables that never end and point only into themselves. */
static const void *const knot[] = {"Method", knot, knot, knot, knot, (void *)-1};
const void *gHotSpotVMStructs = knot, *gHotSpotVMTypes = knot;
long gHotSpotVMStructEntryArrayStride, gHotSpotVMStructEntryTypeNameOffset, gHotSpotVMStructEntryFieldNameOffset,
    gHotSpotVMStructEntryTypeStringOffset = -8, gHotSpotVMStructEntryOffsetOffset = 40, gHotSpotVMStructEntryAddressOffset = 40,
    gHotSpotVMTypeEntryArrayStride, gHotSpotVMTypeEntryTypeNameOffset, gHotSpotVMTypeEntrySuperclassNameOffset,
    gHotSpotVMTypeEntrySizeOffset = 40;
